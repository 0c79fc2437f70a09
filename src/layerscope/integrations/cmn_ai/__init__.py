"""The drop-in for `cmn_ai.callbacks.hook`. It does not depend on cmn_ai."""
