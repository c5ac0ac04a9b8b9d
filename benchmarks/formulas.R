# The models in the help pages of R's packages, each with its data and R's own design. `formulas.py` reads them.
suppressMessages({library(splines); library(lme4)})
packages <- c("stats", "datasets", "splines", "MASS", "boot", "lme4", "nlme", "lattice")
fitters <- c("lm", "glm", "aov", "rlm", "glm.nb", "polr", "gls", "lqs", "loglm", "model.matrix", "lmer", "glmer")

calls_in <- function(code) {
  if (!is.call(code) && !is.expression(code)) return(list())
  own <- if (is.call(code) && deparse(code[[1]])[1] %in% fitters) list(code)
  c(own, unlist(lapply(as.list(code), function(part) if (!missing(part)) calls_in(part))))
}

examples_of <- function(page) {
  file <- tempfile()
  tools::Rd2ex(page, file, commentDontrun = FALSE, commentDonttest = FALSE)
  if (file.exists(file)) tryCatch(parse(file), error = function(e) NULL)
}

table_named <- function(name) {
  found <- new.env()
  suppressWarnings(data(list = name, package = packages, envir = found))
  as.data.frame(get(name, found, inherits = FALSE))
}

described <- function(column) {
  if (is.factor(column)) list(values = as.character(column), levels = I(levels(column)), ordered = is.ordered(column))
  else list(values = as.vector(column))
}

case_of <- function(call) {
  parts <- as.list(call)[-1]
  formula <- eval(Filter(function(part) is.call(part) && identical(part[[1]], as.name("~")), parts)[[1]])
  name <- as.character(if (is.null(parts$data)) Filter(is.name, parts)[[1]] else parts$data)
  table <- table_named(name)
  right <- formula[c(1, length(formula))]
  used <- if ("." %in% all.vars(right)) setdiff(names(table), all.vars(formula[[2]])) else all.vars(right)
  table <- droplevels(head(na.omit(table[setdiff(used, "pi")]), 400))
  stopifnot(ncol(table) > 0)
  frame <- model.frame(nobars(right), table)
  x <- model.matrix(nobars(right), table)
  bars <- findbars(right)
  random <- if (length(bars)) mkReTrms(bars, model.frame(subbars(right), table))
  offset <- model.offset(frame)
  list(
    formula = deparse1(right[[2]]), name = name, table = lapply(table, described), x = unname(x),
    offset = if (is.null(offset)) numeric(nrow(x)) else offset,
    z = if (length(bars)) unname(t(as.matrix(random$Zt))), variances = length(random$theta)
  )
}

calls <- unlist(lapply(packages, function(package) lapply(tools::Rd_db(package), function(page) calls_in(examples_of(page)))))
# A call is left out if its example makes or alters its data, as R then cannot code it from the package's table.
cases <- Filter(Negate(is.null), lapply(calls, function(call) tryCatch(suppressWarnings(case_of(call)), error = function(e) NULL)))
cases <- cases[!duplicated(sapply(cases, function(case) paste(case$formula, case$name)))]
cat(jsonlite::toJSON(unname(cases), digits = NA, auto_unbox = TRUE, null = "null"))
