"""What the mathematics predicts. Shares no code with the simulator."""
