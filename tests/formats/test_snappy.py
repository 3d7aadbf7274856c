"""The expected bytes follow from Snappy's format description."""

import pytest

from dltypes.errors import FileError
from dltypes.formats.tensorflow.snappy import decompress

LONG = bytes(range(256)) + b"end"


@pytest.mark.parametrize(
    ("packed", "plain"),
    [
        (b"\x00", b""),
        (b"\x07\x08xab\x01\x02", b"xababab"),
        (b"\x06\x04ab\x0e\x02\x00", b"ababab"),
        (b"\x03\x04ab\x03\x02\x00\x00\x00", b"aba"),
        (b"\x87\x02\xf4\x02\x01" + LONG + b"\x21\x03", LONG + b"\x00\x01\x02\x03"),
    ],
)
def test_literals_and_each_kind_of_copy(packed, plain):
    assert decompress(packed) == plain


@pytest.mark.parametrize(
    "packed", [b"\x05\x04ab", b"\x06\x04ab\x01\x09", b"\x02\x08ab", b"\x04\x01\x00"]
)
def test_a_damaged_block_is_refused(packed):
    with pytest.raises(FileError, match="damaged"):
        decompress(packed)
