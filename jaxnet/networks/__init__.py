"""What is simulated: rate networks, binary memories, and their builders."""
