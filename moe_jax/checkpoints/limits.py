"""What a checkpoint may claim, well above what published ones hold. Past this it is refused."""

MAX_CONFIG_BYTES = 16 * 2**20  # A list of the modules left in floats can take 3 MB.
MAX_INDEX_BYTES = 256 * 2**20  # Half a million tensors take about 60 MB.
MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
MAX_SHARDS = 2**14
MAX_LAYERS = 2**12
MAX_EXPERTS = 2**14
MAX_SIZE = 2**24  # Of any other whole number: a width, a vocabulary.
