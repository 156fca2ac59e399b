"""The names of the graphs' inputs and outputs, which the exporter writes and the runtime binds.

Both embedding tables are looked up on the host, so the graphs start from their rows.
"""

TABLES = ("embed_tokens", "embed_tokens_per_layer")  # their names among the weights
EMBEDDINGS = "embeddings"  # float32 [tokens, hidden], times sqrt(hidden)
PER_LAYER_EMBEDDINGS = "per_layer_embeddings"  # float32 [tokens, layers * width], as stored
POSITIONS = "positions"  # int32 [tokens]
HORIZONS = "horizons"  # int32 [tokens]: the last position that each token sees in a sliding layer
WANTED = "wanted"  # int32 [rows]: the tokens of this step whose logits are needed
LOGITS = "logits"  # float32 [rows, vocabulary]
HIDDEN = "hidden"  # float32 [rows, hidden], after the final norm

# The drafter takes one token's EMBEDDINGS, POSITIONS, HORIZONS and HIDDEN, and the target's caches.
DRAFT = "draft"  # int32 [1]: the best token
NEXT_HIDDEN = "next_hidden"  # HIDDEN for the following draft
CANDIDATES = "candidates"  # int32 [1, columns of LOGITS]: which tokens a centroid head scored
DRAFTER_PREFIX = "drafter."  # of its weights' names
CLUSTERS = "masked_embedding.clusters"  # a centroid head's rows, in the order of their clusters

# The vision tower takes one image. Each input is float32, with a row for the patches of each of its tokens.
PATCHES = "patches"  # their pixels, from 0 to 1
PLACE_EMBEDDINGS = "place_embeddings"  # for each, the sum of its column's and its row's, from the table
PLACES = "places"  # for each, its column and its row; only for a tower with layers
IMAGE_ROWS = "image_rows"  # float32 [tokens, hidden]: the EMBEDDINGS of the image's tokens
TOWER_PREFIX = "tower."  # of its weights' names

TOWER_INPUTS = (PATCHES, PLACE_EMBEDDINGS, PLACES)
STEP_INPUTS = (EMBEDDINGS, PER_LAYER_EMBEDDINGS, POSITIONS, HORIZONS, WANTED)
TOKENS_AXIS = "tokens"
ROWS_AXIS = "rows"


def cache(layer: int) -> str:
    return f"cache.{layer}"


def updated_cache(layer: int) -> str:
    """The output that is bound to the same address as `cache(layer)`."""
    return f"cache.{layer}.updated"


def layer_output(layer: int) -> str:
    """Not an output, but a name that every pass keeps, so that `verify` can look inside."""
    return f"layers.{layer}.output"


def is_input(name: str) -> bool:
    """Whether the runtime supplies this input. All the others are weights."""
    return name in (*STEP_INPUTS, *TOWER_INPUTS, HIDDEN) or name.startswith("cache.")
