"""`auto` on a table: linear models, boosted trees and networks, blended on left-out domains."""
