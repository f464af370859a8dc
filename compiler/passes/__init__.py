"""Rewrites an executable's programs for one provider on this machine."""
