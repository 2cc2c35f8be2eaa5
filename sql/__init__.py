"""The named SQL files of hiersql, in folders by stage."""
