"""The executor that the two wrappers return, which joins the compiler to the runtime."""
