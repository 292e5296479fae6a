"""Reinforcement learning: rollouts, their rewards and advantages, and the PPO update."""
