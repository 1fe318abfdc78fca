"""What clients send, to one server that all of these modules share."""
