"""Reading questions and images, and generating charts."""
