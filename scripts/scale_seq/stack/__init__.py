"""The patches/ folder, and the checkouts in which it is edited."""
