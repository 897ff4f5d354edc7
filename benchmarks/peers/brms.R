# lme4 and brms doing what `mapper fit --model hbm-stepwise --cv loo` does with given variables.
# Usage: Rscript brms.R TABLE.csv FIXED,... VARYING,... FOLDS CORES OUT.json
# The table has the columns site and y. The first FOLDS plots are each left out in turn.
suppressMessages({library(lme4); library(brms); library(jsonlite)})
args <- commandArgs(trailingOnly = TRUE)
plots <- read.csv(args[1])
fixed <- strsplit(args[2], ",")[[1]]
varying <- strsplit(args[3], ",")[[1]]
terms <- paste(paste(fixed, collapse = " + "), "+ (1 +", paste(varying, collapse = " + "), "| site)")

# Logarithms, standardised by the training plots and held to their range.
prepare <- function(train, table) {
  for (name in unique(c("y", fixed, varying))) {
    values <- train[[name]]
    shift <- if (min(values) > 0) 0 else 0.1 * (mean(values) - min(values)) - min(values)
    own <- log(values + shift)
    held <- log(pmin(pmax(table[[name]], min(values)), max(values)) + shift)
    table[[name]] <- (held - mean(own)) / sqrt(mean((own - mean(own))^2))
  }
  table
}

# The priors' values are data, so that the model is compiled once.
priors <- set_prior("normal(0, sigma_scale)", class = "sigma") + set_prior("lkj(1)", class = "cor")
for (k in seq_along(c(1, fixed))) {
  priors <- priors + set_prior(sprintf("normal(centre[%d], width[%d])", k, k), coef = c("Intercept", fixed)[k])
}
for (k in seq_along(c(1, varying))) {
  name <- c("Intercept", varying)[k]
  priors <- priors + set_prior(sprintf("normal(0, site_scale[%d])", k), class = "sd", group = "site", coef = name)
}

fit <- function(train, compiled = NULL) {
  data <- prepare(train, train)
  mem <- suppressMessages(lmer(as.formula(paste("y ~", terms)), data))
  site_sd <- unname(attr(VarCorr(mem)$site, "stddev"))
  values <- stanvar(unname(fixef(mem)), "centre") + stanvar(2 * unname(sqrt(diag(vcov(mem)))), "width") +
    stanvar(2 * pmax(site_sd, sigma(mem) / 4), "site_scale") + stanvar(2 * sigma(mem), "sigma_scale")
  settings <- list(stanvars = values, chains = 4, iter = 10000, warmup = 1000, thin = 4, cores = as.integer(args[5]),
                   seed = 1, refresh = 0, silent = 2)
  hbm <- suppressWarnings(if (is.null(compiled)) {
    do.call(brm, c(list(as.formula(paste("y ~ 0 + Intercept +", terms)), data, prior = priors), settings))
  } else {
    do.call(update, c(list(compiled, newdata = data, recompile = FALSE), settings))
  })
  draws <- as_draws_array(hbm, variable = "^(b_|sd_|cor_|sigma)", regex = TRUE)
  found <- posterior::summarise_draws(draws, "mean", "sd", "ess_bulk", "ess_tail")
  list(hbm = hbm, ess = min(found$ess_bulk, found$ess_tail), posterior = as.data.frame(found)[1:3],
       divergences = sum(subset(nuts_params(hbm), Parameter == "divergent__")$Value),
       mem = list(estimates = unname(fixef(mem)), errors = unname(sqrt(diag(vcov(mem)))), site_sd = site_sd,
                  sigma = sigma(mem), fitted = unname(fitted(mem))))
}

whole <- fit(plots)
folds <- lapply(seq_len(as.integer(args[4])), function(i) {
  train <- plots[-i, ]
  found <- fit(train, whole$hbm)
  logs <- log(train$y)
  deviation <- sqrt(mean((logs - mean(logs))^2))
  mu <- mean(logs) + deviation * posterior_epred(found$hbm, newdata = prepare(train, plots[i, ]))
  sigma <- deviation * as.vector(as_draws_matrix(found$hbm, variable = "sigma"))
  list(predicted = mean(exp(mu + sigma^2 / 2)), ess = found$ess, divergences = found$divergences)
})
versions <- sapply(c("lme4", "brms", "rstan"), function(name) as.character(packageVersion(name)), simplify = FALSE)
write_json(c(whole[-1], list(folds = folds, versions = versions)), args[6], auto_unbox = TRUE, digits = 6)
