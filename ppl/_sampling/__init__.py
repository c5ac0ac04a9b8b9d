"""`sample`, which joins the layers below it."""
