"""What a watch leaves behind: its files, the post-mortem of a crash, and the rescue checkpoint."""
