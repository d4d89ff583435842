"""Part-based R-CNN (Zhang, Donahue, Girshick and Darrell 2014)."""
