import pytest

import tightmax as tm
from tightmax.tasks import demo


@pytest.fixture(scope="module")
def digits():
    net, (image, label) = tm.load(demo.MODEL), demo.example()
    return net, image.reshape(net.input_shape), label
