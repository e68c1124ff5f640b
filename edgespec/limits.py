"""The sizes past which edgespec refuses."""

PROMPT_BYTES = 64 * 2**20
SEQUENCE_TOKENS = 2**20
DRAFT_TOKENS = 64
LIVE_SEQUENCES = 64
IMPORT_BYTES = 2**30
