"""Train sentiment transformers with 1, 3 and 6 layers on the binary Stanford Sentiment Treebank.

    python benchmarks/sst_models.py DATA

DATA holds train.tsv, dev.tsv and test.tsv, each with the columns label and sentence. The design is
that of Shi et al. (ICLR 2020) with standard LayerNorm, made of stock PyTorch layers.
"""

import argparse
import copy
import csv
from collections import Counter
from pathlib import Path

import torch
from torch import nn

DEPTHS, WIDTH, HEADS, LONGEST = (1, 3, 6), 64, 4, 64
PADDING, UNKNOWN = 0, 1


class Sentiment(nn.Module):
    def __init__(self, vocabulary: int, depth: int, width=WIDTH, longest=LONGEST) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(vocabulary, width), nn.Embedding(longest, width)
        for table in (self.words, self.places):
            nn.init.normal_(table.weight, std=0.02)
        self.norm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, HEADS, 2 * width, batch_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2))

    def forward(self, ids, padding=None):
        x = self.norm(self.words(ids) + self.places.weight[: ids.shape[1]])
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=padding)
        if padding is None:
            return self.head(x.mean(1))
        kept = ~padding[..., None]
        return self.head((x * kept).sum(1) / kept.sum(1))


def read_splits(data: Path) -> tuple[int, dict[str, tuple[torch.Tensor, torch.Tensor]]]:
    """The size of the vocabulary, and each split's padded token ids and labels."""
    texts = {}
    for split in ("train", "dev", "test"):
        with (data / f"{split}.tsv").open(newline="", encoding="utf-8") as file:
            rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
            texts[split] = [(row["sentence"].lower().split(), int(row["label"])) for row in rows]
    counts = Counter(word for words, _ in texts["train"] for word in words)
    numbers = {word: n for n, word in enumerate((w for w in counts if counts[w] > 1), 2)}
    splits = {}
    for split, rows in texts.items():
        ids = [
            torch.tensor([numbers.get(w, UNKNOWN) for w in words[:LONGEST]]) for words, _ in rows
        ]
        labels = torch.tensor([label for _, label in rows])
        splits[split] = nn.utils.rnn.pad_sequence(ids, batch_first=True), labels
    return len(numbers) + 2, splits


@torch.no_grad()
def correct(model: Sentiment, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return model.eval()(ids, ids == PADDING).argmax(1) == labels


def train(model: Sentiment, splits: dict, epochs: int, batch: int = 64) -> Sentiment:
    """The model of the epoch with the best accuracy on the dev split."""
    ids, labels = splits["train"]
    lengths, steps = (ids != PADDING).sum(1), epochs * len(labels.split(batch))
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-3, total_steps=steps)
    best, best_score = model, 0
    for _ in range(epochs):
        model.train()
        # Sentences of about one length share a batch, which saves padding.
        batches = (lengths + 3 * torch.rand(len(ids), device=ids.device)).argsort().split(batch)
        for number in torch.randperm(len(batches)):
            rows = batches[number]
            words = ids[rows, : lengths[rows].max()]
            hidden = torch.rand(words.shape, device=ids.device) < 0.2
            logits = model(words.masked_fill(hidden, UNKNOWN), words == PADDING)
            optimiser.zero_grad()
            nn.functional.cross_entropy(logits, labels[rows]).backward()
            optimiser.step()
            schedule.step()
        if (score := int(correct(model, *splits["dev"]).sum())) > best_score:
            best, best_score = copy.deepcopy(model), score
    return best


def trained(folder: Path, vocabulary: int, depth: int) -> Sentiment:
    model = Sentiment(vocabulary, depth)
    model.load_state_dict(torch.load(folder / f"sst-{depth}.pt", weights_only=True))
    return model.eval()


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("data", type=Path, help="the folder of train.tsv, dev.tsv and test.tsv")
    add("--out", type=Path, default=Path("build/benchmarks"), help="where models are kept")
    add("--depths", type=int, nargs="+", default=DEPTHS)
    add("--device", default="cpu")
    return parser


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    vocabulary, splits = read_splits(args.data)
    splits = {name: [part.to(args.device) for part in split] for name, split in splits.items()}
    args.out.mkdir(parents=True, exist_ok=True)
    for depth in args.depths:
        torch.manual_seed(depth)
        model = train(Sentiment(vocabulary, depth).to(args.device), splits, args.epochs)
        accuracy = correct(model, *splits["test"]).double().mean()
        torch.save(model.cpu().state_dict(), args.out / f"sst-{depth}.pt")
        print(f"{depth} layer(s): test accuracy {accuracy:.1%}", flush=True)


if __name__ == "__main__":
    main()
