"""The ops' derivatives, beyond the extension's own gradients. Importing it registers them."""

from . import attention as attention
from . import softmax as softmax
