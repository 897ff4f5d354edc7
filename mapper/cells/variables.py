"""The names of the variables, in the order in which they are stored."""

PERCENTILES = (1, 5, 10, 20, 25, 30, 40, 50, 60, 70, 75, 80, 90, 95)
SLICES = 10
LAYERS = 10
TEXTURE_STATISTICS = ("Con", "Diss", "Hom", "Ene", "Ent", "Mean", "Var", "Std", "Cor")

# The first 116 are those of Liu, Li, Li and Lu (2026), Remote Sensing 18(1):115, table 3.
REGULAR = ("GF", "CC", *(f"H{p}" for p in PERCENTILES), *(f"D{i}" for i in range(SLICES)))
TEXTURES = tuple(f"{name}{layer}" for name in TEXTURE_STATISTICS for layer in range(LAYERS))
MOMENTS = ("Hmean", "Hsd", "TCHmean", "TCHsq", "TCHsd")
CUSTOMARY = ("H99", "Hmax", "Hcv")

NAMES = REGULAR + TEXTURES + MOMENTS + CUSTOMARY
COLUMN = {name: column for column, name in enumerate(NAMES)}
