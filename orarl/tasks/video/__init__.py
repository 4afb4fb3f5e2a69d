"""The tasks on images and videos."""
