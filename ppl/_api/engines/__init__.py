"""The engines that `sample` chooses among. Each says whether it suits a model, and at what price."""
