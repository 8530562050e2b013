"""A vendor's file through its reader alone."""

from modelfmt.vendors import registry
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.source import MemorySource


def program(data):
    bundle = Bundle(MemorySource(data))
    by_magic = (format_ for format_ in registry.FORMATS if format_.has_magic_of(bundle.head))
    return registry.read(registry.detect(bundle) or next(by_magic), bundle)


def models(data):
    return {submodel.model.name: submodel.model for submodel in program(data).submodels}


def model(data):
    return program(data).submodels[0].model


def graph(data, index=0):
    return program(data).submodels[index].graph()


def operator_rows(data):
    """Each row of the default model's operators, as `(op, count, target, custom, macs)`."""
    rows = graph(data).computation().operators
    return [(row.op, row.count, row.target, row.custom, row.macs) for row in rows]


def weights(data, index=0):
    """Each weight's bytes; None for one that the file does not store plainly."""
    return {
        tensor.name: None if offset is None else data[offset : offset + size]
        for tensor, size, offset, _ in program(data).submodels[index].weights
    }
