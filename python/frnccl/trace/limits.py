"""How much input is accepted. Each figure is far above real use, and docs/stock-dumps.md states them."""

MAX_RANKS = 1 << 20
MAX_FILES = 1 << 21
MAX_DUMP_BYTES = 512 << 20
MAX_TRACE_BYTES = 16 << 30
MAX_UNPACKED_BYTES = 256 << 30
MAX_ARCHIVE_DEPTH = 4
MAX_GROUPS = 1 << 16
MAX_DIMENSIONS = 64
MAX_FRAMES = 1024
MAX_TEXT = 4096
