import copy
import pickle

import pytest

import modelfmt
from tests.support import FIXTURES


@pytest.mark.parametrize("name", ["birds.bin", "colors.tflite"])
def test_an_error_keeps_its_message_in_args_and_survives_a_pickle(tmp_path, name):
    (tmp_path / name).write_bytes((FIXTURES / name).read_bytes()[:300])
    with pytest.raises(modelfmt.DamagedFileError) as caught:
        modelfmt.open(tmp_path / name)
    error = caught.value
    assert "found 300 bytes" in error.args[0]
    assert str(error) == f"{tmp_path / name}: {error.cause}"
    for twin in (pickle.loads(pickle.dumps(error)), copy.copy(error)):
        assert (type(twin), str(twin), twin.args) == (type(error), str(error), error.args)


def test_an_error_keeps_the_one_that_caused_it():
    header = b'{"w":{"dtype":"U8","shape":[-5],"data_offsets":[0,0]}}'
    with pytest.raises(modelfmt.DamagedFileError, match="safetensors file is damaged") as caught:
        modelfmt.open(len(header).to_bytes(8, "little") + header)
    assert caught.value.__cause__.path == "w.shape"
