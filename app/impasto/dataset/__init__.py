"""Pictures and captions: finding, reading, bucketing and ordering them."""
