"""What the simulator looks for as it runs: races on chip and in GM, and reads of unwritten bytes."""
