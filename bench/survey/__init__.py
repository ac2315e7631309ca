"""Times every feature beside its limit."""
