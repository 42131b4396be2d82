"""Images: each is one immutable EROFS file, named by its digest."""
