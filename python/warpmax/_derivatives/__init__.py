"""The ops' derivatives, beyond the extension's own gradients. Importing it registers them."""

from . import attention as attention
from . import log_softmax as log_softmax
from . import softmax as softmax
from . import token_sums as token_sums
