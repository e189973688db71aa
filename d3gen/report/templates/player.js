"use strict";
// Plays a trajectory's unmasking. Text from the data enters the page through textContent and title only.

const STEP_MS = { slowest: 300, fastest: 40, total: 8000 };

/** What a position holds once `done` steps have run: null while it is masked. */
function textAfter(token, done) {
  if (token.step >= done) return null;
  const next = token.edits.find((edit) => edit.step >= done);
  return next ? next.old : token.text;
}

function describe(token) {
  const edits = token.edits.map((edit) => `\nstep ${edit.step}: "${edit.old}" edited to "${edit.new}"`);
  return `token ${token.id}, unmasked at step ${token.step}, confidence ${token.confidence}${edits.join("")}`;
}

class Player {
  constructor(root) {
    this.find = (selector) => root.querySelector(selector);
    this.attempts = JSON.parse(this.find("script").textContent);
    this.slider = this.find("[name=step]");
    this.timer = null;

    const choice = this.find("[name=attempt]");
    this.attempts.forEach((attempt, index) => choice.add(new Option(attempt.label, index)));
    choice.onchange = () => this.load(this.attempts[choice.value]);
    this.find("[name=colour]").onchange = () => this.paint();
    this.find("[name=play]").onclick = () => (this.timer ? this.pause() : this.play());
    this.find("[name=back]").onclick = () => this.seek(this.done - 1);
    this.find("[name=forward]").onclick = () => this.seek(this.done + 1);
    this.slider.oninput = () => this.seek(this.slider.valueAsNumber);
    this.load(this.attempts[0]);
  }

  load(attempt) {
    this.attempt = attempt;
    this.tokens = attempt.tokens.map(([id, text, step, confidence, tail, edits]) => {
      const token = { id, text, step, confidence, tail, edits, span: document.createElement("span") };
      token.span.className = tail ? "token tail" : "token";
      token.span.title = describe(token);
      return token;
    });
    this.find(".tokens").replaceChildren(...this.tokens.map((token) => token.span));
    this.find(".question").textContent = attempt.question;
    this.find(".answers").textContent = attempt.answers;
    this.find(".badge").textContent = attempt.reason;
    this.find(".badge").classList.toggle("good", attempt.reason === "correct");
    this.find(".edits").hidden = !this.tokens.some((token) => token.edits.length);
    this.find(".tails").hidden = !this.tokens.some((token) => token.tail);
    this.slider.max = attempt.steps;
    this.paint();
    this.seek(attempt.steps);
  }

  paint() {
    const byStep = this.find("[name=colour]").value === "step";
    const last = Math.max(this.attempt.steps - 1, 0);
    for (const token of this.tokens) {
      token.span.style.setProperty("--level", byStep ? token.step / (last || 1) : 1 - token.confidence);
    }
    this.find(".low").textContent = byStep ? "step 0" : "confidence 1";
    this.find(".high").textContent = byStep ? `step ${last}` : "0";
  }

  show(done) {
    this.done = Math.min(Math.max(done, 0), this.attempt.steps);
    const latest = this.done - 1;
    let unmasked = 0;
    for (const token of this.tokens) {
      const text = textAfter(token, this.done);
      const changed = token.step === latest || token.edits.some((edit) => edit.step === latest);
      // A mask keeps the width of the token to come, so that the lines do not jump.
      token.span.textContent = text ?? textAfter(token, token.step + 1);
      token.span.classList.toggle("masked", text === null);
      token.span.classList.toggle("edited", token.edits.some((edit) => edit.step <= latest));
      token.span.classList.toggle("changed", changed && this.done < this.attempt.steps);
      if (text !== null && !token.tail) unmasked += 1;
    }
    this.slider.value = this.done;
    this.find("output").textContent = `${this.done} of ${this.attempt.steps} steps · ${unmasked} tokens`;
  }

  seek(done) {
    this.pause();
    this.show(done);
  }

  play() {
    if (this.done === this.attempt.steps) this.show(0);
    const pace = Math.min(Math.max(STEP_MS.total / this.attempt.steps, STEP_MS.fastest), STEP_MS.slowest);
    this.timer = setInterval(() => {
      this.show(this.done + 1);
      if (this.done === this.attempt.steps) this.pause();
    }, pace);
    this.find("[name=play]").textContent = "Pause";
  }

  pause() {
    clearInterval(this.timer);
    this.timer = null;
    this.find("[name=play]").textContent = "Play";
  }
}

document.querySelectorAll(".player").forEach((root) => new Player(root));
