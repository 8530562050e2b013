"""Buffers for RKNN's padded rows, native layout and batches, also as release 1.0 described them."""

import json
from dataclasses import replace

import numpy as np
import pytest

import modelfmt
from modelfmt import buffers
from modelfmt.errors import ModelError, ModelWarning
from modelfmt.model.tensor import CHANNELS_LAST, with_packed_stride
from tests.support import modelfmt_cli, report
from tests.vendors.builders.rknn import with_images
from tests.vendors.reading import model

IMAGE = ((1, 3, 7, 30), (1, 1, 7, 30, 3), 672)
RESULT = ((1, 5, 4, 8), (1, 2, 4, 8, 16), 1024)
PHOTOS = np.random.default_rng(0).integers(0, 256, (8, 7, 30, 3), np.uint8)


def values(shape):
    return np.random.default_rng(1).integers(-128, 128, shape, np.int8)


def as_the_npu_reads(photos):
    """Pixel - 128, in rows of 32 pixels."""
    return np.pad(photos ^ 0x80, [(0, 0), (0, 0), (0, 2), (0, 0)]).tobytes()


def input_buffer(found, photos):
    return bytes(buffers.to_device(found.inputs[0], buffers.prepare(found, list(photos))["image"]))


@pytest.mark.parametrize("batch", [1, 8])
def test_each_row_of_each_photo_is_padded(batch):
    found = model(with_images(IMAGE, batch=batch))
    assert input_buffer(found, PHOTOS[:batch]) == as_the_npu_reads(PHOTOS[:batch])
    with pytest.raises(ModelError, match="found 3"):
        buffers.prepare(found, list(PHOTOS[:3]))


def test_an_input_that_the_runtime_converts_is_dense():
    tensor = model(with_images(((1, 8, 4, 4), (1, 1, 4, 4, 16), 256))).inputs[0]
    array = values(tensor.shape)
    assert bytes(buffers.to_device(tensor, array)) == array.transpose(CHANNELS_LAST).tobytes()


def test_an_output_is_dense_and_its_native_size_is_refused():
    tensor = model(with_images(IMAGE, RESULT)).outputs[0]
    array = values(tensor.shape)
    assert bytes(buffers.to_device(tensor, array)) == array.tobytes()
    np.testing.assert_array_equal(buffers.from_device(tensor, array.tobytes()), array)
    with pytest.raises(ModelError, match=r"160 bytes of NCHW, found 1024, .* native NC1HWC2"):
        buffers.from_device(tensor, bytes(1024))


def test_an_output_of_equal_sizes_is_read_with_a_warning_unless_its_layout_is_stated():
    tensor = model(with_images(IMAGE, ((1, 32, 4, 8), (1, 2, 4, 8, 16), 1024))).outputs[0]
    array = values(tensor.shape)
    with pytest.warns(ModelWarning, match="same size in NCHW and in its native NC1HWC2"):
        np.testing.assert_array_equal(buffers.from_device(tensor, array.tobytes()), array)
    dense = replace(tensor, allocated_size=None)
    np.testing.assert_array_equal(buffers.from_device(dense, array.tobytes()), array)
    native = replace(tensor, format="FMT_NC1HWC2", block_layout=(1, 16, 1, 1), stride=None)
    blocks = array.reshape(1, 2, 16, 4, 8).transpose(0, 1, 3, 4, 2)
    np.testing.assert_array_equal(buffers.from_device(native, blocks.tobytes()), array)


@pytest.mark.parametrize(
    "result",
    [((1, 5, 1, 1), (1, 2, 1, 1, 16), 32), ((1, 4, 2, 3), (1, 4, 2, 3), 64)],
    ids=["one pixel", "no blocks"],
)
def test_a_native_buffer_in_the_dense_order_is_read(result):
    shape, _, size = result
    tensor, array = model(with_images(IMAGE, result)).outputs[0], values(shape)
    found = buffers.from_device(tensor, array.tobytes().ljust(size, b"\0"))
    np.testing.assert_array_equal(found, array)


@pytest.fixture
def old_container(tmp_path):
    """As release 1.0 packed a batch of 8: one sample, whose rows lie end to end."""
    one = model(with_images(IMAGE, RESULT))
    described = replace(
        one,
        info={**one.info, "batch_num": 8, "owner": "vision"},
        inputs=[with_packed_stride(one.inputs[0], CHANNELS_LAST)],
    )
    assert described.inputs[0].stride == (630, 1, 90, 3)
    (tmp_path / "model.rknn").write_bytes(with_images(IMAGE, RESULT, batch=8))
    with modelfmt.Writer(tmp_path / "old.bin", sync=False) as writer:
        writer.add(described, files={"model.rknn": tmp_path / "model.rknn"}, program="model.rknn")
    return tmp_path / "old.bin"


def test_a_container_of_release_1_0_gives_no_wrong_buffer_in_silence(old_container):
    with modelfmt.open(old_container) as file:
        old = file.model
    (warning,) = modelfmt.verify(old_container).warnings
    assert "without the padding of its rows" in warning
    with pytest.raises(ModelError, match=r"padding of its rows.*pack it again"):
        buffers.to_device(old.inputs[0], values(IMAGE[0]))
    with pytest.raises(ModelError, match="native NC1HWC2"):
        buffers.from_device(old.outputs[0], bytes(1024))
    with pytest.warns(ModelWarning, match=r"takes 8 photos.*pack it again"):
        assert buffers.prepare(old, list(PHOTOS))["image"].shape == (8, 3, 7, 30)


def test_extracting_and_packing_again_corrects_it(old_container, tmp_path):
    parts, spec, new = tmp_path / "parts", tmp_path / "spec.json", tmp_path / "new.bin"
    assert modelfmt_cli("extract", old_container, "-o", parts).code == 0
    described = report(old_container, "--all")
    for entry in (described, *described["models"]):
        del entry["input"], entry["output"]
    spec.write_text(json.dumps(described))
    assert modelfmt_cli("pack", parts / "model.rknn", "--spec", spec, "-o", new).code == 0
    assert modelfmt.verify(new).warnings == ()
    with modelfmt.open(new) as file:
        assert file.model.info["owner"] == "vision"
        assert input_buffer(file.model, PHOTOS) == as_the_npu_reads(PHOTOS)
