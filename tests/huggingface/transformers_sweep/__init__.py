"""Every model type of transformers, built small, on warpmax against "eager"."""
