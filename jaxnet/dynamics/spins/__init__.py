"""The engine behind `recall`: one block sweep, and the fields of each kind of memory."""
