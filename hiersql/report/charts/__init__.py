"""The report's figures, one module per section. SQL computes the rows; these modules only draw them."""
