"""What an author gets: a goal's folder, its brief, and the copy of this library that a model may see."""
