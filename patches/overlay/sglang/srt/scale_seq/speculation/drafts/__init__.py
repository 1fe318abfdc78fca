"""What proposes a chain. A poor draft costs time, and never changes an answer."""
