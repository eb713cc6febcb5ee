"""Meta-World's fifty tasks: their difficulty tiers from the DP3 paper, and their instructions."""

TIERS = {
    "easy": (
        "button-press button-press-topdown button-press-topdown-wall button-press-wall coffee-button dial-turn "
        "door-close door-lock door-open door-unlock drawer-close drawer-open faucet-close faucet-open handle-press "
        "handle-press-side handle-pull handle-pull-side lever-pull peg-unplug-side plate-slide plate-slide-back "
        "plate-slide-back-side plate-slide-side reach reach-wall window-close window-open"
    ),
    "medium": (
        "basketball bin-picking box-close coffee-pull coffee-push hammer peg-insert-side push-wall soccer sweep "
        "sweep-into"
    ),
    "hard": "assembly hand-insert pick-out-of-hole pick-place push push-back",
    "very-hard": "disassemble pick-place-wall shelf-place stick-pull stick-push",
}
TIER_OF = {task: tier for tier, tasks in TIERS.items() for task in tasks.split()}

TUNING = (
    "pick-place",
    "push",
    "assembly",
    "coffee-pull",
    "hammer",
    "peg-insert-side",
    "sweep",
    "shelf-place",
    "lever-pull",
    "door-open",
)
"""Settings are chosen on these tasks alone. The other forty are for reporting."""


_WORDINGS = {
    "assembly": ("pick up the ring nut and lower it onto the peg", "fit the nut over the peg"),
    "basketball": ("drop the basketball through the hoop", "dunk the ball in the basket"),
    "bin-picking": ("move the cube from one bin to the other bin", "transfer the block into the second bin"),
    "box-close": ("put the lid on the box", "cover the box with its lid"),
    "button-press": ("press the button from the front", "push in the button that faces you"),
    "button-press-topdown": ("press the button from above", "push the button straight down"),
    "button-press-topdown-wall": (
        "reach over the wall and press the button from above",
        "get past the wall, then push down on top of the button",
    ),
    "button-press-wall": (
        "go around the wall and press the button from the front",
        "avoid the wall and push in the button that faces you",
    ),
    "coffee-button": ("press the button on the coffee machine", "start the coffee maker with its button"),
    "coffee-pull": ("pull the mug away from the coffee machine", "take the cup out from under the coffee maker"),
    "coffee-push": ("push the mug under the coffee machine", "slide the cup beneath the coffee maker"),
    "dial-turn": ("turn the dial", "rotate the dial knob"),
    "disassemble": ("lift the ring nut off the peg", "remove the nut from the peg"),
    "door-close": ("close the door", "swing the door shut"),
    "door-lock": ("lock the door", "turn the latch so that the door is locked"),
    "door-open": ("open the door", "swing the door wide open"),
    "door-unlock": ("unlock the door", "turn the latch so that the door is unlocked"),
    "drawer-close": ("close the drawer", "push the drawer shut"),
    "drawer-open": ("open the drawer", "pull the drawer out"),
    "faucet-close": ("turn the faucet off", "shut off the tap"),
    "faucet-open": ("turn the faucet on", "open the tap"),
    "hammer": ("drive the nail in with the hammer", "grab the hammer and hit the nail"),
    "hand-insert": ("lower the block into the hole with the gripper", "grasp the block and insert it in the hole"),
    "handle-press": ("press the handle down", "push down on the handle"),
    "handle-press-side": ("press the sideways handle down", "push down on the handle at the side"),
    "handle-pull": ("pull the handle up", "raise the handle"),
    "handle-pull-side": ("pull the sideways handle up", "raise the handle at the side"),
    "lever-pull": ("swing the lever up", "lift the lever until it is upright"),
    "peg-insert-side": ("insert the peg sideways into the hole", "stick the peg into the hole from the side"),
    "peg-unplug-side": ("unplug the peg sideways", "pull the plug out to the side"),
    "pick-out-of-hole": ("pick the puck out of the hole", "fetch the puck up from the pit"),
    "pick-place": ("pick up the puck and carry it to the goal", "lift the puck and bring it to the target"),
    "pick-place-wall": (
        "pick up the puck and carry it over the wall to the goal",
        "lift the puck above the wall and bring it to the target",
    ),
    "plate-slide": ("slide the plate forward into the net", "shove the plate ahead into the net"),
    "plate-slide-back": ("slide the plate back out of the net", "drag the plate backwards from the net"),
    "plate-slide-back-side": ("slide the plate sideways out of the net", "drag the plate from the net, to the side"),
    "plate-slide-side": ("slide the plate sideways into the net", "shove the plate into the net at the side"),
    "push": ("push the puck along the table to the goal", "slide the puck forward to the target"),
    "push-back": ("drag the block back to the goal", "pull the block backwards to the target"),
    "push-wall": ("push the puck around the wall to the goal", "slide the puck past the wall to the target"),
    "reach": ("move the gripper to the goal", "reach the target with your hand"),
    "reach-wall": ("move the gripper over the wall to the goal", "reach above the wall to the target with your hand"),
    "shelf-place": ("put the block on the shelf", "set the block down on top of the shelf"),
    "soccer": ("kick the soccer ball into the goal", "score a goal with the football"),
    "stick-pull": ("hook the jug with the stick and pull it", "use the rod to drag the pitcher closer"),
    "stick-push": ("push the jug away with the stick", "use the rod to shove the pitcher off"),
    "sweep": ("sweep the block to the edge of the table", "brush the cube off to the side of the table"),
    "sweep-into": ("sweep the block into the hole", "brush the cube into the opening"),
    "window-close": ("close the window", "slide the window shut"),
    "window-open": ("open the window", "slide the window pane open"),
}
"""Each task's instruction in the demonstrations, and a rewording that only evaluation uses. A model wrote both."""
INSTRUCTIONS, REWORDINGS = ({task: pair[place] for task, pair in _WORDINGS.items()} for place in (0, 1))
