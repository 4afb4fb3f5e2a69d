"""Images and videos: where a record names them, which frames are used, and how they are decoded."""
