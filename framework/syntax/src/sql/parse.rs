//! From tokens to a tree.

use super::tokens::Token;
use super::{MAX_DEPTH, Mistake, Node, Operand, Place, Relation};

const KEYWORDS: [&str; 12] = [
    "NOT",
    "AND",
    "OR",
    "BETWEEN",
    "IN",
    "TRUE",
    "FALSE",
    "NULL",
    "IS",
    "CONTAINS",
    "STARTSWITH",
    "ENDSWITH",
];

type Parsed<'a, T> = Result<T, Mistake<'a>>;

pub(super) fn condition<'a>(tokens: &[(Token<'a>, &'a str)]) -> Parsed<'a, Node> {
    let mut parser = Parser { tokens, depth: 0 };
    let is_clause = parser.sees("WHERE") && matches!(tokens.get(2), Some((Token::Sign(_), _)));
    parser.require(!is_clause, "write the condition without WHERE")?;
    let root = parser.any()?;
    // A broker would stop reading here, and say nothing.
    parser.require(parser.tokens.is_empty(), "expected AND, OR or the end")?;
    Ok(root)
}

struct Parser<'t, 'a> {
    tokens: &'t [(Token<'a>, &'a str)],
    depth: usize,
}

impl<'a> Parser<'_, 'a> {
    fn peek(&self) -> Option<Token<'a>> {
        self.tokens.first().map(|(token, _)| *token)
    }

    fn rest(&self) -> &'a str {
        self.tokens.first().map_or("", |(_, rest)| rest)
    }

    fn sees(&self, wanted: &str) -> bool {
        let Some(Token::Word(seen) | Token::Sign(seen)) = self.peek() else { return false };
        seen.eq_ignore_ascii_case(wanted)
    }

    fn advance(&mut self) {
        self.tokens = self.tokens.get(1..).unwrap_or_default();
    }

    fn eat(&mut self, wanted: &str) -> bool {
        self.sees(wanted).then(|| self.advance()).is_some()
    }

    fn mistake(&self, problem: &'static str) -> Mistake<'a> {
        Mistake { rest: self.rest(), problem }
    }

    fn require(&self, holds: bool, problem: &'static str) -> Parsed<'a, ()> {
        if holds { Ok(()) } else { Err(self.mistake(problem)) }
    }

    fn expect(&mut self, wanted: &str, problem: &'static str) -> Parsed<'a, ()> {
        let found = self.eat(wanted);
        self.require(found, problem)
    }

    fn separated<T>(
        &mut self,
        separator: &str,
        item: fn(&mut Self) -> Parsed<'a, T>,
    ) -> Parsed<'a, Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat(separator) {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn any(&mut self) -> Parsed<'a, Node> {
        let all = |this: &mut Self| Ok(joined(Node::All, this.separated("AND", Self::term)?));
        Ok(joined(Node::Any, self.separated("OR", all)?))
    }

    fn term(&mut self) -> Parsed<'a, Node> {
        let negated = self.eat("NOT");
        let node = if self.eat("(") {
            self.depth += 1;
            self.require(self.depth <= MAX_DEPTH, "parentheses nest over 64 deep; flatten them")?;
            let inner = self.any()?;
            self.expect(")", "expected AND, OR or `)`")?;
            self.depth -= 1;
            inner
        } else if negated {
            // A broker reads `NOT a = 1` as `(NOT a) = 1`.
            return Err(self.mistake("put what follows NOT in parentheses"));
        } else {
            self.predicate()?
        };
        Ok(not_if(negated, node))
    }

    fn predicate(&mut self) -> Parsed<'a, Node> {
        let rest = self.rest();
        let left = self.operand()?;
        let relations = [
            ("=", Relation::Equal),
            ("<>", Relation::Equal),
            ("<", Relation::Less),
            ("<=", Relation::LessOrEqual),
            (">", Relation::Greater),
            (">=", Relation::GreaterOrEqual),
        ];
        if let Some((sign, relation)) = relations.into_iter().find(|(sign, _)| self.sees(sign)) {
            self.advance();
            let comparison = compare(left, relation, self.operand()?);
            return Ok(not_if(
                sign == "<>",
                comparison.map_err(|problem| Mistake { rest, problem })?,
            ));
        }
        match left {
            Operand::Property(name) => self.test_of(name),
            Operand::Boolean(value) => Ok(Node::Constant(value)),
            _ => Err(self.mistake("expected a comparison, such as `=` or `>`")),
        }
    }

    fn test_of(&mut self, property: String) -> Parsed<'a, Node> {
        if self.eat("IS") {
            let negated = self.eat("NOT");
            self.expect("NULL", "expected NULL")?;
            return Ok(not_if(negated, Node::IsNull(property)));
        }
        let negated = self.eat("NOT");
        if self.eat("IN") {
            self.expect("(", "expected a list, as in IN ('a', 'b')")?;
            let list = self.separated(",", Self::text)?;
            self.expect(")", "expected `,` or `)`")?;
            return Ok(not_if(negated, Node::In(property, list)));
        }
        if self.eat("BETWEEN") {
            return self.between(property, negated);
        }
        self.require(!self.sees("LIKE"), "RocketMQ has no LIKE; use CONTAINS or STARTSWITH")?;
        let places =
            [("CONTAINS", Place::Anywhere), ("STARTSWITH", Place::Start), ("ENDSWITH", Place::End)];
        let (_, place) = (places.into_iter().find(|(word, _)| self.eat(word)))
            .ok_or_else(|| self.mistake("expected a comparison, IS, IN or BETWEEN"))?;
        Ok(Node::Search { property, place, text: self.text()?, negated })
    }

    fn between(&mut self, property: String, negated: bool) -> Parsed<'a, Node> {
        let rest = self.rest();
        let low = self.operand()?;
        self.expect("AND", "expected AND and the upper bound")?;
        let high = self.operand()?;
        if low.as_double().zip(high.as_double()).is_some_and(|(low, high)| low > high) {
            return Err(Mistake { rest, problem: "write the lower bound first" });
        }
        let bound = |relation, limit| {
            compare(Operand::Property(property.clone()), relation, limit)
                .map_err(|problem| Mistake { rest, problem })
        };
        Ok(if negated {
            Node::Any(vec![bound(Relation::Less, low)?, bound(Relation::Greater, high)?])
        } else {
            let low = bound(Relation::GreaterOrEqual, low)?;
            Node::All(vec![low, bound(Relation::LessOrEqual, high)?])
        })
    }

    fn text(&mut self) -> Parsed<'a, String> {
        let Some(Token::Text(text)) = self.peek() else {
            return Err(self.mistake("expected a string in single quotes"));
        };
        self.advance();
        Ok(text.replace("''", "'"))
    }

    fn operand(&mut self) -> Parsed<'a, Operand> {
        let negative = self.eat("-");
        let signed = negative || self.eat("+");
        let operand = match self.peek() {
            Some(Token::Number(digits)) => number(digits, negative),
            _ if signed => Err("expected a number after the sign"),
            Some(Token::Text(_)) => return self.text().map(Operand::Text),
            _ if self.sees("TRUE") || self.sees("FALSE") => Ok(Operand::Boolean(self.sees("TRUE"))),
            _ if self.sees("NULL") => Err("write IS NULL or IS NOT NULL"),
            Some(Token::Word(name)) if !KEYWORDS.iter().any(|word| self.sees(word)) => {
                Ok(Operand::Property(name.to_owned()))
            }
            _ => Err("expected a property's name, a string or a number"),
        };
        let operand = operand.map_err(|problem| self.mistake(problem))?;
        self.advance();
        Ok(operand)
    }
}

fn joined(join: fn(Vec<Node>) -> Node, nodes: Vec<Node>) -> Node {
    <[_; 1]>::try_from(nodes).map_or_else(join, |[only]| only)
}

fn not_if(negated: bool, node: Node) -> Node {
    if negated { Node::Not(Box::new(node)) } else { node }
}

fn compare(left: Operand, relation: Relation, right: Operand) -> Result<Node, &'static str> {
    use Operand::{Boolean, Property, Text};
    match (&left, &right) {
        (Text(_) | Boolean(_), _) | (_, Text(_) | Boolean(_)) if relation != Relation::Equal => {
            Err("only numbers can be greater or less; write the number without quotes")
        }
        (Boolean(_), Property(_)) => Err("write the property first, as in `paid = TRUE`"),
        (Property(_), _) | (_, Property(_)) => Ok(Node::Compare(left, relation, right)),
        _ => Err("one side must be a property's name, without quotes"),
    }
}

fn number(digits: &str, negative: bool) -> Result<Operand, &'static str> {
    let sign: i8 = if negative { -1 } else { 1 };
    if digits.contains(['.', 'e', 'E']) {
        return match digits.parse::<f64>() {
            Ok(value) if value.is_finite() => Ok(Operand::Double(value * f64::from(sign))),
            _ => Err("this number is too large, or has both a fraction and an `L`"),
        };
    }
    if digits.len() > 1 && digits.starts_with('0') {
        return Err("write the number without a leading zero, or zero without an `L`");
    }
    let value: i64 = (digits.trim_end_matches(['l', 'L']).parse())
        .map_err(|_| "this number does not fit in 64 bits; write it with a fraction")?;
    Ok(match i32::try_from(value) {
        Ok(small) => Operand::Int(small * i32::from(sign)),
        Err(_) => Operand::Long(value * i64::from(sign)),
    })
}
