"""Every vendor's format that we know, and the one way in to their readers.

A reader is a module or package beside this one, named as its format, with these functions:

- `read(bundle) -> ReadResult` describes the model. Its errors give only their reason.
- `matches(bundle) -> bool` is needed if the format has no magic, or shares its magic with another.
  It must be true of a truncated file too, and of no other kind of file.
- `matches_folder(bundle) -> bool` is needed if the format has a `folder_entry`. It says whether a
  folder with such a file is one model.
- `read_outline(bundle) -> ReadResult` is a short cut for a format in which `read` is slow. Its
  models must have the same `info`, `inputs` and `outputs` as from `read`, and may lack the rest.

A reader is imported only when a file may be its own, so more formats do not slow the start.
"""

from __future__ import annotations

import os
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

from modelfmt.collector import collector_paused
from modelfmt.errors import DamagedFileError, UnsupportedFileError, in_part
from modelfmt.limits import MAX_MODELS
from modelfmt.model.contents import ReadResult, Submodel, check_members
from modelfmt.model.model import PARTIAL_OPTIONS, changed
from modelfmt.wire.bundle import Bundle


class Format(NamedTuple):
    """A format, with all that code outside its reader needs to know about it."""

    name: str
    """As reports give it. It is also the name of the reader's module."""
    title: str
    """As messages give it. If there is no reader, it starts with 'a' or 'an'."""
    magic: bytes | tuple[bytes, ...] | None = None
    """How its files may start. It is None if they may start in any way, and () for a folder."""
    magic_offset: int = 0
    has_reader: bool = True
    """False for a format that we only name, with the advice to wrap it."""
    is_generic: bool = False
    """Its files are seldom models, as with ZIP. A collection passes over them."""
    confirmed_by: str | None = None
    """The function of `signatures` that a file must also pass, in place of a reader's `matches`."""
    folder_entry: str | None = None
    """For a model that is a folder: the file in it that the reader starts from."""
    folder_suffix: str | None = None
    """For a model that is a folder: how that folder's name ends, if there is a convention."""
    suffixes: tuple[str, ...] = ()
    """How its files' names usually end, if that is not a dot and its `name`."""
    weights_suffix: str | None = None
    """The suffix of its file of weights, if that is found only by having the model's stem."""
    chip: str | None = None
    """The hardware that its programs need, in words, for a file that does not name its chip."""
    weights_only: bool = False
    """Its files hold no program. They are always cut at their weights, and cannot be run."""
    counts_parameters: bool = False
    """Its reader counts the parameters. If it cannot, the weights' elements are not used."""
    lists_all_weights: bool = False
    """Its graph lists every constant with its type, which a compiled program keeps to itself."""
    lists_parts: bool = False
    """Parts of its model are models too. Each names the whole one in `info["part_of"]`."""
    holds_models: bool = False
    """Its models are members, each a whole file of another format, which an engine may run."""
    needs_inference: bool = False
    """Its files often lack the shapes of inner tensors, which `--infer` gets from its engine."""
    may_append_labels: bool = False
    """Its files may be followed by a ZIP that holds their labels."""
    always_has_digests: bool = False
    """Its vendor's tools state digests in every file that they write."""
    read_by_release_1_0: bool = False
    """Never set this for a new format. Release 1.0 wrapped all the others, and users rely on it."""
    lost_batch_in_release_1_0: bool = False
    """Release 1.0 gave its inputs the shape of one sample, and the batch only as `batch_num`."""

    def reader(self) -> ModuleType:
        return import_module(f"{__package__}.{self.name}")

    def file_suffixes(self) -> tuple[str, ...]:
        """Return how its files' names usually end, with the commonest first."""
        return self.suffixes or (f".{self.name}",)

    def has_magic_of(self, head: bytes) -> bool:
        return self.magic is not None and head.startswith(self.magic, self.magic_offset)


# A text format's files may also start with a byte order mark, or with white space.
_TEXT_STARTS = (b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff", b" ", b"\t", b"\r", b"\n")
_ZIP_STARTS = tuple(bytes(zeros) + b"PK\x03\x04" for zeros in range(4))

# Formats with a magic are tried first, and then those without. Each group is tried in this order,
# so a reader must stand above a named format of the same magic, and a sure test above a weak one.
# fmt: off
FORMATS = (
    Format("tflite", "TFLite", b"TFL3", 4, lists_all_weights=True, may_append_labels=True,
           read_by_release_1_0=True),
    Format("rknn", "RKNN", b"RKNN\0\0\0\0", chip="a Rockchip NPU", read_by_release_1_0=True,
           lost_batch_in_release_1_0=True),
    Format("bmodel", "bmodel", b"\xee\xaa\x55\xff", chip="a Sophgo TPU", always_has_digests=True,
           read_by_release_1_0=True),
    # Any version matches, so that the reader can name it. The zeros rule out text like "RESNET18".
    Format("executorch", "ExecuTorch", b"\0\0ET", 2, suffixes=(".pte",), weights_suffix=".ptd",
           lists_all_weights=True, read_by_release_1_0=True),
    Format("hef", "Hailo HEF", b"\x01HEF", chip="a Hailo NPU", always_has_digests=True),
    Format("cvimodel", "cvimodel", b"CviModel", chip="a CVITEK TPU", always_has_digests=True),
    Format("espdl", "ESP-DL", (b"EDL1", b"EDL2", b"PDL1", b"PDL2", b"PDL3"),
           chip="an Espressif ESP32", lists_all_weights=True),
    Format("nbg", "VeriSilicon NBG", b"VPMN", suffixes=(".nb", ".nbg"), chip="a VeriSilicon NPU"),
    Format("gguf", "GGUF", b"GGUF", lists_all_weights=True),
    Format("ort", "ORT", b"ORTM", 4, lists_all_weights=True),
    Format("ptd", "ExecuTorch .ptd", b"FT01", 4, lists_all_weights=True),
    Format("litertlm", "LiteRT-LM", b"LITERTLM", lists_all_weights=True, holds_models=True),
    Format("task", "MediaPipe .task", _ZIP_STARTS, lists_all_weights=True, holds_models=True),
    # An ONNX file starts with the same byte, and should not pay for importing this reader.
    Format("coreml", "Core ML", (b"\x08", b"{", *_TEXT_STARTS), confirmed_by="is_coreml",
           folder_entry="Manifest.json", folder_suffix=".mlpackage", suffixes=(".mlmodel",),
           lists_all_weights=True),
    Format("openvino", "OpenVINO IR", (b"<", b"\0<", *_TEXT_STARTS), suffixes=(".xml",),
           weights_suffix=".bin", lists_all_weights=True),
    Format("ncnn", "ncnn", (b"\xdd\x85\x76\0", b"7767517", b"7\0", b"\x007", *_TEXT_STARTS),
           suffixes=(".param", ".param.bin"), weights_suffix=".bin", lists_all_weights=True),
    Format("huggingface", "Hugging Face", (), folder_entry="config.json", weights_only=True,
           counts_parameters=True),
    # Version 3 of kmodel and every xmodel have no magic. Their first bytes only spare other files
    # the cost of importing these readers, whose `matches` decides.
    Format("kmodel", "kmodel", (b"LDMK", b"\3\0\0\0"), chip="a Kendryte chip"),
    Format("xmodel", "xmodel", b"\x0a", chip="an AMD DPU", lists_parts=True),
    Format("safetensors", "safetensors", weights_only=True, read_by_release_1_0=True),
    Format("mnn", "MNN", lists_all_weights=True, needs_inference=True, read_by_release_1_0=True),
    Format("onnx", "ONNX", lists_all_weights=True, needs_inference=True, read_by_release_1_0=True),

    Format("rknn", "an encrypted RKNN", b"CYPTRKNN", has_reader=False),
    Format("rknn3", "an RKNN3", b"RKNX", has_reader=False),
    Format("om", "an Ascend .om", b"IMOD", has_reader=False, confirmed_by="is_binary"),
    Format("om", "a HiSilicon .om", b"PICO", has_reader=False, confirmed_by="is_binary"),
    Format("tensorrt", "a TensorRT engine", (b"ptrt", b"ftrt"), has_reader=False,
           suffixes=(".engine", ".plan", ".trt")),
    Format("tensorrt", "a TensorRT engine", b"\0{", 3, has_reader=False,
           confirmed_by="is_tensorrt_after_json"),
    Format("rkllm", "an RKLLM", b"\xda\xee\xb3\x36", has_reader=False),
    Format("mlmodelc", "a compiled Core ML", (), has_reader=False, folder_entry="coremldata.bin",
           folder_suffix=".mlmodelc"),
    Format("dlc", "a Qualcomm DLC", b"PK\x03\x04", has_reader=False, confirmed_by="is_dlc"),
    Format("zip", "a ZIP", (b"PK\x03\x04", b"PK\x05\x06"), has_reader=False, is_generic=True),
    Format("hdf5", "an HDF5", b"\x89HDF\r\n\x1a\n", has_reader=False, is_generic=True),
    Format("gzip", "a gzip", b"\x1f\x8b\x08", has_reader=False, is_generic=True),
    Format("elf", "an ELF", b"\x7fELF", has_reader=False, is_generic=True),
)
# fmt: on

_UNKNOWN = Format("", "", has_reader=False)


def by_name(name: object) -> Format:
    """Return the format of this name. For any other name, return one that has no traits."""
    return next((format_ for format_ in FORMATS if format_.name == name), _UNKNOWN)


def format_by_extension(file_name: str) -> str | None:
    """Return the label of a file whose content is in no format that we know, such as `json`."""
    extension = os.path.splitext(file_name)[1][1:].lower()
    # A name does not make a file a model that an engine could be handed.
    return None if by_name(extension).has_reader else extension or None


def detect(bundle: Bundle) -> Format | None:
    """Return the format of a bundle's entry, found by content. It may be one without a reader."""
    with_magic = [format_ for format_ in FORMATS if format_.has_magic_of(bundle.head)]
    candidates = with_magic + [format_ for format_ in FORMATS if format_.magic is None]
    return next((format_ for format_ in candidates if _matches(format_, bundle)), None)


def read(format_: Format, bundle: Bundle, *, outline: bool = False) -> ReadResult:
    """Describe a bundle with its format's reader. An error from within names the format."""
    reader = format_.reader()
    read_bundle = getattr(reader, "read_outline", reader.read) if outline else reader.read
    with in_part(f"{format_.title} file"), collector_paused():
        found: ReadResult = read_bundle(bundle)
        if not found.submodels:
            raise DamagedFileError("it holds no model")
        if len(found.submodels) > MAX_MODELS:
            raise UnsupportedFileError(f"it holds more than the limit of {MAX_MODELS} models")
        check_members(found.members, bundle.entry.size)
    return found._replace(submodels=[*map(_with_options_marked, found.submodels)])


def _with_options_marked(submodel: Submodel) -> Submodel:
    """Mark a model's options as partial, since no format records all that its compiler had."""
    model = submodel.model
    if "build_option" not in model.info:
        return submodel
    return submodel._replace(model=changed(model, info={**model.info, PARTIAL_OPTIONS: True}))


def _matches(format_: Format, bundle: Bundle) -> bool:
    if format_.confirmed_by:
        from modelfmt.vendors import signatures

        return bool(getattr(signatures, format_.confirmed_by)(bundle))
    matches = getattr(format_.reader(), "matches", None) if format_.has_reader else None
    return matches is None or bool(matches(bundle))
