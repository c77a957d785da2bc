"""What `import tightmax` gives, and what it costs."""

import subprocess
import sys

import tightmax as tm


def test_the_demo_needs_neither_torch_nor_onnx_until_it_is_verified():
    program = (
        "import sys, tightmax\n"
        "from tightmax import demo\n"
        "assert demo is tightmax.demo and demo.MODEL.is_file() and demo.example()\n"
        "assert not {'torch', 'onnx', 'onnxruntime'} & set(sys.modules)\n"
        "assert isinstance(tightmax.nn.Sparsemax(), sys.modules['torch'].nn.Module)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_the_example_fits_the_demo_model():
    image, label = tm.demo.example()
    assert tm.verify(tm.load(tm.demo.MODEL), tm.Ball(image, 0.001), label=label).verdict == "proved"


def test_the_modules_are_listed():
    assert {"demo", "nn", "plot"} <= set(dir(tm))
