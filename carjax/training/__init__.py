"""One trainer for a probe, a tuned top and a full fine-tune, and the cache of its frozen prefix."""
