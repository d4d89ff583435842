"""The classes and captions of the zero-shot heads, and of things that are not cars."""

COLORS = (
    *("black", "white", "silver", "gray", "red", "orange", "yellow", "green", "blue", "purple"),
    *("pink", "brown", "beige"),
)
TYPES = (
    *("sedan", "hatchback", "SUV", "coupe", "convertible", "station wagon", "pickup truck"),
    *("minivan", "van"),
)
VIEWPOINTS = {
    "front": "front view of a car",
    "rear": "rear view of a car",
    "side": "side view of a car",
    "front-side": "front three quarter view of a car",
    "rear-side": "rear three quarter view of a car",
}
# A softmax over cars alone would find a car in any photo. These take that probability.
NOT_CARS = [
    f"a photo of a {thing}"
    for thing in (
        *("person", "crowd", "face", "dog", "cat", "bird", "horse", "cow", "fish", "insect"),
        *("wild animal", "flower", "tree", "forest", "grass", "field", "mountain", "beach", "lake"),
        *("sky", "sunset", "snow", "empty road", "empty street", "pavement", "empty parking lot"),
        *("road markings", "road sign", "traffic light", "fence", "wall", "building", "house"),
        *("window", "bridge", "city skyline", "temple", "room", "kitchen", "furniture", "food"),
        *("fruit", "drink", "clothes", "shoes", "toy", "tool", "machine", "computer", "phone"),
        *("book", "document", "screenshot", "chart", "map", "logo", "text", "painting", "cartoon"),
        *("abstract pattern", "texture", "random noise", "blank image", "black image"),
        *("blurry image", "bicycle", "motorcycle", "boat", "airplane", "train", "tractor", "bus"),
    )
]
