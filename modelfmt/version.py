"""The release's number. The file format has its own, in `container.header`."""

VERSION = "1.1.0"
