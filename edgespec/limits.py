"""The sizes past which edgespec refuses."""

PROMPT_BYTES = 64 * 2**20
SEQUENCE_TOKENS = 2**20
DRAFT_TOKENS = 64
LIVE_SEQUENCES = 64
WAITING_REQUESTS = 1024
WEIGHT_BITS = (3, 4, 5, 6, 8)  # the widths to which weights can be quantized
SCHEMA_BYTES = 2**20
IMPORT_BYTES = 2**30
DOCUMENT_BYTES = 2**30  # a PDF, or an Office file unpacked
OFFICE_TAGS = 5 * 10**6  # in the XML that is held whole, which is all but a workbook's sheets
HTML_TAGS = 10**6
TABLE_ROWS = 2**20
FOLDER_FILES = 10_000
FOLDER_BYTES = 256 * 2**20  # of text
PICTURES = 32
PICTURE_PIXELS = 100 * 10**6
PICTURE_BYTES = 256 * 2**20
TOOLS = 512
ENCODED_INPUTS = 2048  # to embed or rerank at a time
NO_REPEAT_NGRAM = 128  # a ban costs this many passes over the sequence, for each token
STOPS = 1024  # strings, and as many lists of tokens
STOP_LENGTH = 2**16  # characters in all of those strings, and tokens in all of those lists
