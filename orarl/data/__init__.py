"""From files to tokenised examples, and the order in which they are drawn."""
