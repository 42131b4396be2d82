"""The `archive` tier, exports, and looking after what is stored."""
