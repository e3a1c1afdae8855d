"""Tables saved in format version 1. They open, sample and score, but nothing makes new ones."""
