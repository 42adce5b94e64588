"""Stand-ins for sentence-transformers' four classes, for inference. See docs/reference/sentence-transformers.md."""

from octavo.integrations.sentence_transformers._cross_encoder import CrossEncoder
from octavo.integrations.sentence_transformers._dense import SentenceTransformer
from octavo.integrations.sentence_transformers._multi_vector import MultiVectorEncoder
from octavo.integrations.sentence_transformers._sparse import SparseEncoder

__all__ = ["CrossEncoder", "MultiVectorEncoder", "SentenceTransformer", "SparseEncoder"]
