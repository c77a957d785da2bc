"""The certified and attacked ℓ2 radius of one word in DistilBERT, unchanged.

    python benchmarks/distilbert.py                 # search for the radius
    python benchmarks/distilbert.py --radius 0.005  # one bound, and no attack

It downloads the model from the Hugging Face hub.
"""

import argparse
import resource
import time

import numpy as np
import torch

import tightmax as tm
from tightmax.core.budget import Budget
from tightmax.core.options import Deadline, Options
from tightmax.engines.bound import bound
from tightmax.engines.plan import EFFORTS
from tightmax.tasks import questions
from tightmax.tasks.sentences import Sentence

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--sentence", default="the movie was a great deal of fun")
    add("--word", default="great")
    add("--radius", type=float)
    add("--timeout", type=float, default=900)
    args = parser.parse_args()
    sentence = Sentence.of(MODEL, args.sentence)
    net, position = sentence.net, sentence.find([args.word])[0]
    print(*sentence.tokens)
    if args.radius is None:
        found = sentence.radius(position, effort=1, timeout=args.timeout)
        print(found, f"attacked ÷ certified: {found.attacked / (found.certified or 1e-300):.0f}")
    else:
        ball = tm.Ball(net.example, args.radius, 2, torch.arange(len(sentence.tokens)) == position)
        logits = net.original(net.example.numpy().astype(net.dtype)).ravel()
        question = questions.about_label(net, ball, logits.argmax())
        problem, started = questions.as_problem(question, Options())[0], time.monotonic()
        budget = Budget.of(net.graph, None, Deadline())
        with torch.no_grad():
            outputs = bound(EFFORTS[1], problem.graph, problem.region, Options(), budget).outputs
        print(f"margin {np.ptp(logits):.3f}, at least {outputs.lower.min():.3f} in the ball")
        print(f"{time.monotonic() - started:.0f} s for the bound", *budget.notes, sep="\n")
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024e-9:.1f} GB")


if __name__ == "__main__":
    main()
