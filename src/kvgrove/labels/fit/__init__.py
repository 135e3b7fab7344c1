"""`Engine.fit` and `Classifier`: questions that have learnt from known answers."""
