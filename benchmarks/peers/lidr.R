# Heights over the ground triangulation, then the 26 regular variables, on one thread.
# Rscript lidr.R [--classify] [--heights=normalized] [--cell=20] OUT.tif FILE...
arguments <- commandArgs(trailingOnly = TRUE)
classify <- "--classify" %in% arguments
normalized <- "--heights=normalized" %in% arguments
cell <- as.numeric(sub("--cell=", "", c(grep("^--cell=", arguments, value = TRUE), 20)[1]))
arguments <- grep("^--", arguments, value = TRUE, invert = TRUE)
suppressPackageStartupMessages(library(lidR))
options(lidR.progress = FALSE)
set_lidr_threads(1)
data.table::setDTthreads(1)

percents <- c(1, 5, 10, 20, 25, 30, 40, 50, 60, 70, 75, 80, 90, 95)
labels <- c("GF", "CC", paste0("H", percents), paste0("D", 0:9))

regular_variables <- function(height, return_number) {
  tall <- height >= 2
  values <- c(1 - mean(tall), mean(tall[return_number == 1L]), rep(NA_real_, 24))
  if (any(tall)) {
    canopy <- height[tall]
    slice <- findInterval(canopy, seq(2, max(canopy), length.out = 11)[1:10])
    values[3:26] <- c(quantile(canopy, percents / 100, names = FALSE), tabulate(slice, 10) / length(canopy))
  }
  structure(as.list(values), names = labels)
}

map_cloud <- function(las) {
  if (classify) las <- classify_ground(las, pmf(ws = 5, th = 3))  # one window, its quickest setting
  if (!normalized) las <- normalize_height(las, tin())
  pixel_metrics(las, ~ regular_variables(Z, ReturnNumber), res = cell)
}

tiles <- arguments[-1]
raster <- if (length(tiles) > 1) {
  survey <- readLAScatalog(tiles, select = if (classify) "xyzrnc" else "xyzrc", progress = FALSE)
  opt_chunk_buffer(survey) <- if (normalized) 0 else 20
  catalog_map(survey, map_cloud, .options = list(raster_alignment = cell))
} else {
  map_cloud(readLAS(tiles, select = if (classify) "xyzrnc" else "xyzrc"))
}
terra::writeRaster(raster, arguments[1], overwrite = TRUE)
