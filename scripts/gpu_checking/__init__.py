"""The parts of scripts/gpu_check.sh. Each has `run(folder, toy)`, which prints its findings and says if it passed."""
